"""Facts about the device, and settings of the process."""
