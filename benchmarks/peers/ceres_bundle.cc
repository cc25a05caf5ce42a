// Solves a plain BAL problem with Ceres, in BAL's own camera model.
// Usage: ceres_bundle PROBLEM SOLVER VALUES_OUT REPEATS THREADS. Prints one JSON object.

#include <ceres/ceres.h>
#include <ceres/rotation.h>

#include <chrono>
#include <cstdio>
#include <fstream>
#include <iostream>
#include <sstream>

struct Sighting {
  double u, v;

  template <class T>
  bool operator()(const T* camera, const T* point, T* out) const {
    T seen[3];
    ceres::AngleAxisRotatePoint(camera, point, seen);
    const T depth = -(seen[2] + camera[5]);
    const T x = (seen[0] + camera[3]) / depth, y = (seen[1] + camera[4]) / depth;
    const T square = x * x + y * y;
    const T scale = camera[6] * (1.0 + square * (camera[7] + square * camera[8]));
    out[0] = scale * x - u;
    out[1] = scale * y - v;
    return true;
  }
};

double megabytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;)
    if (double kilobytes; word == field && status >> kilobytes) return kilobytes / 1024;
  return 0;
}

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

int main(int, char** argv) {
  const double baseline = megabytes("VmRSS:"), opened = now();
  FILE* file = std::fopen(argv[1], "r");
  int cameras, points, count;
  if (!file || std::fscanf(file, "%d %d %d", &cameras, &points, &count) != 3) return 1;
  std::vector<std::tuple<int, int, Sighting>> sightings(count);
  for (auto& [camera, point, at] : sightings)
    if (std::fscanf(file, "%d %d %lf %lf", &camera, &point, &at.u, &at.v) != 4) return 1;
  std::vector<double> guess(9 * cameras + 3 * points), values;
  for (double& number : guess)
    if (std::fscanf(file, "%lf", &number) != 1) return 1;
  const double reading = now() - opened;

  ceres::Solver::Options options;
  ceres::StringToLinearSolverType(argv[2], &options.linear_solver_type);
  options.preconditioner_type = ceres::SCHUR_JACOBI;
  options.max_num_iterations = 200;
  options.num_threads = std::stoi(argv[5]);
  options.logging_type = ceres::SILENT;
  ceres::Solver::Summary summary;
  std::ostringstream seconds;
  double peak = 0;
  // With no repeats, the one run is timed: a large problem needs no warm-up.
  const int repeats = std::stoi(argv[4]);
  for (int repeat = 0; repeat <= repeats; ++repeat) {
    values = guess;
    double* first_point = &values[9 * cameras];
    ceres::Problem problem;
    for (const auto& [camera, point, at] : sightings)
      problem.AddResidualBlock(new ceres::AutoDiffCostFunction<Sighting, 2, 9, 3>(new Sighting(at)),
                               nullptr, &values[9 * camera], first_point + 3 * point);
    options.linear_solver_ordering = std::make_shared<ceres::ParameterBlockOrdering>();
    for (int k = 0; k < points; ++k)
      options.linear_solver_ordering->AddElementToGroup(first_point + 3 * k, 0);
    for (int k = 0; k < cameras; ++k)
      options.linear_solver_ordering->AddElementToGroup(&values[9 * k], 1);
    const double began = now();
    ceres::Solve(options, &problem, &summary);
    if (repeat > 0 || repeats == 0) seconds << (repeat > 1 ? "," : "") << now() - began;
    if (repeat == 0) peak = megabytes("VmHWM:") - baseline;
  }
  std::ofstream(argv[3], std::ios::binary)
      .write(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(double));
  std::cout << "{\"solve\":[" << seconds.str() << "],\"read\":[" << reading
            << "],\"iterations\":" << summary.iterations.size() - 1 << ",\"megabytes\":" << peak
            << "}\n";
}
