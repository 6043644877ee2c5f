"""The parts of the benchmark `clock`, which times TRL's trainers against a stand-in server."""
