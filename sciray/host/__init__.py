"""The integration with Nerfstudio that all methods share, and the workarounds for its bugs."""
