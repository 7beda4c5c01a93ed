"""Search spaces and a sweep's stored files. This package does not import Ray."""
