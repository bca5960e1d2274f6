"""From a Python call to compiled code: capture, the compile policy and cache, and state buffers."""
