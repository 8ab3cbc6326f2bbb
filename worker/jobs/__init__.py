"""A job on a worker: prepared, replayed from its log, and generated choice by choice."""
