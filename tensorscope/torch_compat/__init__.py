"""Every private torch API and every patch of torch, with its devices and process groups."""
