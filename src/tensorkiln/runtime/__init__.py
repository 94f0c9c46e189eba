"""What a compiled program needs in order to run. None of it imports the compiler."""
