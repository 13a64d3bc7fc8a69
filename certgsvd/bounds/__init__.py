"""Upper and lower bounds on the Lipschitz constant."""
