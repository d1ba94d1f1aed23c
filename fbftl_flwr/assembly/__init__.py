"""From a scenario to the objects that it describes; shared by the server and the clients."""
