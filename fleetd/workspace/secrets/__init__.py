"""Finding secrets, and replacing them by placeholders in all that the model is shown."""
