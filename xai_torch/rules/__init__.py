"""The rule language: parser, tensor predicates and CNF."""
