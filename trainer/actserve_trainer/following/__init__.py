"""A trainer that follows a log as a service: what it reads, where it keeps its place, and when it releases."""
