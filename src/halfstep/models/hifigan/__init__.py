"""HiFi-GAN (Kong et al., 2020): its generator and discriminators, and a lighter generator."""
