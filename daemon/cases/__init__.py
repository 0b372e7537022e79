"""The lifecycle of cases: reconciliation with the matcher, the actions of users, and queries."""
