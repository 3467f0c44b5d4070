"""What is known of each operator. `registry` has the facts, and the rest answers from them."""
