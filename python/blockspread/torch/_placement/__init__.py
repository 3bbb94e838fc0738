"""Plans where a module's units go, and moves its tensors there."""
