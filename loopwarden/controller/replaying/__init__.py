"""Finding a finished call again when its callback is entered a second time."""
