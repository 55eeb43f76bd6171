"""What updates read from: the replay buffers."""
