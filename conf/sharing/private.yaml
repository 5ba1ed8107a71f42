kind: private
