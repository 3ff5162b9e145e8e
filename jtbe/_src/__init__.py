"""The implementation. Nothing here is public, and docs/architecture.md describes the packages."""
