"""Quality metrics of a registration of any anatomy, and the gate that compares them with tolerances."""
