"""What AWS Neuron instances support, and where neuronx-distributed places a rank."""
