"""Text encoders: token ids to one vector per text, with sequence packing and mixed precision."""
