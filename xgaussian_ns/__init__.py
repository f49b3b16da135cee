"""X-Gaussian: real-time X-ray novel view synthesis, and an attenuation volume, from radiative Gaussians."""
