"""Messages, transfer, liveness, election and rounds, as a state machine with no socket, clock or tensor."""
