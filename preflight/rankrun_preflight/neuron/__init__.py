"""The cores of AWS's Neuron instances, and where neuronx-distributed places a rank."""
