"""What every package needs of torch: private APIs, nested containers, tensor facts and random state."""
