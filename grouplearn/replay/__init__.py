"""Replay buffers, which store transitions, and samplers, which draw minibatches from them."""
