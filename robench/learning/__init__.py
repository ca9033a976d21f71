"""Collection, replay buffers and advantages, which trainers and learned attacks share."""
