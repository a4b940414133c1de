"""The interfaces between the engine and its parts. Implement one to extend fedcore."""
