"""`data.load`: a function of the user's that returns `fit`'s arguments."""
