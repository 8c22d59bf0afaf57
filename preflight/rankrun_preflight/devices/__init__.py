"""What this host has to compute on, read without taking hold of any device."""
