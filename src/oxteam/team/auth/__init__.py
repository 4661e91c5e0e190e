"""Who belongs to a team: the certificate authority, invites, and each machine's credentials."""
