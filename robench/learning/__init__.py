"""Collection, replay buffers, advantages and PPO, which trainers and learned attacks share."""
