"""Spiking encoders, and the limits and the simulator of SynSense's Speck."""
