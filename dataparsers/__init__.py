"""One Nerfstudio DataParser per method."""
