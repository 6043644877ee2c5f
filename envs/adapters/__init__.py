"""Users' own environments: any Gymnasium class, and AgentGym's servers."""
