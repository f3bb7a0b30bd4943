"""Reading a live PyTorch model: its layers, its passes and its optimizer."""
