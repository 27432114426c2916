"""ResNet, the image classifier."""
