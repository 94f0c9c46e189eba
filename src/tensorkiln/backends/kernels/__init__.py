"""What the templates of every back end build on, in turning a fused group into the loop IR."""
