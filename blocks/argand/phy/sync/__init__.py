"""Finding frames in samples: bursts by their prefixes and pilots, and scheduled slots."""
