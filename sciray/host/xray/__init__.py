"""The Nerfstudio glue that the two X-ray methods share."""
