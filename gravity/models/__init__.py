"""The model seam and its transports."""
