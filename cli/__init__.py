"""The `judgesmith` command. Each module parses, calls and prints, and imports its work only when it runs."""
