"""`fleetctl acp`: chats as sessions of the Agent Client Protocol."""
