"""What a person has written for other agents: instructions, rules, skills, saved commands, roles and deny rules."""
