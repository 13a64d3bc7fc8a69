"""PyTorch modules and exported programs, lowered to the graph through torch.export."""
