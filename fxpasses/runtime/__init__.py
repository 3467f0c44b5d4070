"""What runs during a step: custom operators, autograd functions and dispatch modes."""
