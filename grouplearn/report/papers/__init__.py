"""Report sections that reproduce the two papers' tables and figures, test their claims, and extend them."""
