"""The control channel: connections, their handshake, and the messages that they carry."""
