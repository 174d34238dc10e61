"""Step control for derivatives, which a solve adds while it is being differentiated."""
