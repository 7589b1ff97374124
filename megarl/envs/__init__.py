"""What answers the model between its turns: environments and tools."""
