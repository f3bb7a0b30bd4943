"""Reading a live Keras model: its layers, its passes and its optimizer."""
