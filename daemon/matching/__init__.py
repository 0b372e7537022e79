"""Matching of a patient's series to routes: a pure function of the series, the routes and the time."""
