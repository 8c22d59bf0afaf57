"""The data types and the small tools that all other layers share."""
